"""What the lab's scripts share: networks, clusters, containers and the scenario language."""
