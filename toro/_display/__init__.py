"""Looking at a tensor: statistics, text, HTML and plots. Nothing here touches the graph or the random state."""
