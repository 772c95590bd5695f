"""What the tests share: the one comparison, a reference evaluator for graphs, and a generator of programs."""
