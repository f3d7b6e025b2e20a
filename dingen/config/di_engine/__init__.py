"""DI-engine's configs, translated into dingen's. The defaults are those of its release 0.5.3."""
