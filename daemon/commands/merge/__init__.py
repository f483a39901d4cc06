"""`stepwatch merge`. To have one capture open at a time, it reads each twice: to align it, and to draw it."""
