"""A real daemon that is killed over and over, under a workload that keeps track of its promises."""
