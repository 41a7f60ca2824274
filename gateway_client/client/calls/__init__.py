"""The groups of methods that make up ComputeClient. They may import `transport`."""
