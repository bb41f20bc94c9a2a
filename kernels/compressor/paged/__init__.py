"""The compressor for serving: pools the groups that close, and keeps the open ones in pages."""
