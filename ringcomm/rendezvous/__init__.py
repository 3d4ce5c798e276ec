"""Where ranks meet: membership, generations, liveness and the store. Never on the data path."""
