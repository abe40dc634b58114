"""A tensor's values in forms that other systems read: JSON, `TensorProto` and a hash."""
