"""Peak memory: one big model on each rank against DDP, and what a fit announces."""
