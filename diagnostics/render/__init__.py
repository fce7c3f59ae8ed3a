"""The formats of a report. `Report.render` imports each by its name."""
