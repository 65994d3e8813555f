"""The buffers that CUPTI fills, and the memory that decoded rows take."""
