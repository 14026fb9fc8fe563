extends: c100_sl
scenario: {increment: 5}
