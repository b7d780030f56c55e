"""Shows a report: as text for people, as JSON for programs."""
