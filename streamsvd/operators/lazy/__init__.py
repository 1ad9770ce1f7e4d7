"""Operations that wrap other matrices and copy nothing."""
