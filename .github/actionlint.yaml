self-hosted-runner:
  labels: [hybrid-cgroups]
