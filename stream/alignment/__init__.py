"""Puts ranks on one clock by the collectives that they share, and says who waited for whom.

Ranks leave a collective together, whenever each entered it. `pairing` finds which collectives of two devices are the
same ones, `links` turns those into the difference of two clocks, `clocks` joins the links into one solution, and
`meetings` compares the starts on that clock.
"""
