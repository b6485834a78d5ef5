"""What ranks tell each other through the rendezvous store."""
