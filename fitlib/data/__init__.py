"""From the user's loaders to windows of batches, sharded across ranks and resumable."""
