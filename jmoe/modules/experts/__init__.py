"""Expert modules, which all implement `base.RoutedExperts`."""
