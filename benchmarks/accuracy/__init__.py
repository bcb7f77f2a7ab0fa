"""The quality of trained models, and the agreement of exported and third-party ones."""
