"""The layers of `SwarmModule`, one job each: Relay, Results, Persistence, Lifecycle."""
