"""The commands behind ./dev. They use only the standard library, as they set up the rest."""
