"""The runtimes, behind one protocol. Synchronous: no async and no queues."""
