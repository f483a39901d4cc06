"""What an average step spends its time on: measured, totalled by rank, and then compared or advised on."""
