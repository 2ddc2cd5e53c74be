"""The compiler pass: finds attention in an FX graph by what it computes, and replaces it with our ops."""
