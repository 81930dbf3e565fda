"""What lives in a policy beside SB3's networks: the maps between the env's units and theirs."""
