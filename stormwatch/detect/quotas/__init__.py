"""Follows how much of each provider's quota is left, and which edges are refused for want of money."""
