import re


def order_number(message: str) -> str:
    found = re.search(r"([A-Z]{2})-(\d{4})", message)
    return f"{found[1]}-{found[2]}" if found else "none"
