"""The Python interface. `spinetrace` exports its public names."""
