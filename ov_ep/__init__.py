"""The OpenVINO provider: a capability table claims nodes, and guards cover what it cannot know."""
