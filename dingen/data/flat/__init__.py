"""From a flat log of steps, in whichever container, to episodes."""
