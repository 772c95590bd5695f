"""What can be shown of a graph without changing it. An analysis that gives up gives the safe answer."""
