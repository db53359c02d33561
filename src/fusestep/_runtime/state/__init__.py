"""An optimizer's state: `slots.py` knows each kind, and the other modules go over the parameters."""
