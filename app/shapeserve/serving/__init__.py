"""Keep models available: settings, stored state, loading, scheduling, metrics. No HTTP."""
