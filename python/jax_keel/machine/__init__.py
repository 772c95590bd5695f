"""What Keel knows of CPUs: their features, what work costs on them, and how it is split."""
