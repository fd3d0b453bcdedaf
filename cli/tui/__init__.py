"""The screen of `browse`. Nothing else imports Textual, and `launch` does only once it has a terminal."""
