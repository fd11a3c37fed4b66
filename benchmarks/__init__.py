"""Measures crosslane against its peers. Run it with ./dev bench [name ...]."""
