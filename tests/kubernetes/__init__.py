"""What only Kubernetes has, on a real cluster."""
