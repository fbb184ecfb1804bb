def known_fault(engine, title, values): return None
