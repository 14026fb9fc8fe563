extends: c100_barlow
scenario: {increment: 5}
