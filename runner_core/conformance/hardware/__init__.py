"""The check for new hardware: operations, graphs, collectives, models through vLLM, and speeds, and then a report."""
