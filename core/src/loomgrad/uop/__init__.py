"""The one node type, and the machinery that matches, rewrites and checks graphs of it."""
