"""The screen of `browse`. Nothing else imports Textual, and the command does so only once it has a terminal."""
