"""Looking after work that is under way: waiting, stopping, warm workers and stewards. Start at driver.py."""
