// Written by `./dev tune`. Each line is a TunedPlan, and they are sorted by GPU.
