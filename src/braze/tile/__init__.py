"""From a launch to the nameless kernel that it runs, and from that to Tile code."""
