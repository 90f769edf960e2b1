"""What a fit returns: predictions, draws and diagnostics."""
