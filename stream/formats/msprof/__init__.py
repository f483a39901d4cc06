"""Raw msprof slices (`PROF_*`)."""
