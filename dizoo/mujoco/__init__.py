"""Task families on gymnasium's MuJoCo environments."""
