"""Results to pictures and to one offline HTML page."""
