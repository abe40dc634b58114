"""Gradients of whole trees and functions."""
