"""From an inference graph to one that gives a loss and its gradients."""
