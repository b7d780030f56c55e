"""The second part of the interview round: topics, their experiments, questions, and a schedule of reviews."""
