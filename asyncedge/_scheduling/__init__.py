"""Who runs next, with whom, and who must yield. Pure: no threads and no clock."""
