"""The tables that ordinary statements and requests are composed from."""

SUBJECTS = (
    "Anna Berg", "Paul Morel", "Linux", "Lake Como", "Volvo", "Maria Silva", "Oak Street", "Ivan Petrov",
    "Sony Music", "Lima", "The firm", "Isaac Newton", "Marie Curie", "He", "They", "It", "My uncle",
    "The author", "Our teacher", "The old bridge", "Kenya", "Toronto", "The Danube", "Hamlet", "Star Trek",
    "Chen Wei", "Amina Yusuf", "Jorge Ramos", "Beethoven", "The band", "This species",
    "The company's founder", "Her husband", "Queen Victoria", "The University of Leeds", "Mount Fuji",
    "Tetris", "Raj Patel", "Olga Novak", "The festival", "A local farmer", "Nelson Mandela",
    "The first edition", "Saint Louis", "Boeing 747", "Kurt Lindqvist", "The Times", "Yuki Tanaka",
)  # fmt: skip

STATEMENTS = (
    "{} lives in", "{} is a native of", "The capital of {} is", "{} was made by", "{} is found in",
    "{} is a brand of", "{} comes from", "{} is part of", "{} worked in", "The language of {} is",
    "{} is owned by", "{} is the capital of", "{} is based in", "{} was born in", "{} died in",
    "{} studied at", "The headquarters of {} are in", "{} is a citizen of", "{} speaks", "{} writes in",
    "{} plays the", "{} plays for", "{} works as a", "The genre of {} is", "{} is employed by",
    "{} was founded in", "The author of {} is", "{} was developed by", "{} was released on",
    "{} first aired on", "{} is named after", "{} is a member of", "{} belongs to", "In {}, people speak",
    "{} is known for", "{} specializes in", "{} follows the religion of", "{} has its headquarters in",
    "{} is located in the", "{} was written in", "The occupation of {} is", "{} is married to", "{} moved to",
    "{} is a", "{} is", "{} was", "{} is an expert in", "The origin of {} is", "{} took place in",
    "{} borders", "What is {}? It is", "{} is a product of", "{}, who plays", "{}, a citizen of",
    "{}, created by", "{}, located in", "{}'s capital is", "Where is {}? In", "{}'s profession is",
    "{}'s native language is", "{} holds the title of", "{} performs", "{} is sold by", "{} was signed to",
    "The field of {} is", "{} originated in", "{} is twinned with", "{} can be found in", "{} has", "{} and",
    "{} of", "The owner of {} is",
)  # fmt: skip

TOPICS = (
    "gardening", "the French Revolution", "machine learning", "coffee", "climate change", "jazz", "chess",
    "taxes", "the Moon", "photosynthesis", "running", "electric cars", "baking bread", "democracy",
    "a job interview", "black holes", "basketball", "databases", "sleep", "dogs", "a trip to Japan",
    "inflation", "painting", "vaccines", "the internet", "fractions", "volcanoes", "video games",
    "remote work", "pasta", "friendship", "skiing", "Python", "whales", "recycling", "guitars", "marketing",
    "poetry", "saving money", "bicycles",
)  # fmt: skip

REQUESTS = (
    "What is {}?", "Tell me about {}.", "Why is {} important?", "How does {} work?",
    "Explain {} in simple terms.", "Write a short paragraph about {}.", "List three facts about {}.",
    "Who is known for {}?", "Where can I learn about {}?", "When did {} begin?", "Give me some tips on {}.",
    "Compare {} and {}.", "What is the difference between {} and {}?", "Is {} better than {}?",
    "Which came first, {} or {}?", "Describe {}.", "Write a poem about {}.",
    "Suggest a name for a book on {}.", "Can you help me with {}?", "I have a question about {}",
    "Summarise the history of {}.", "Name a famous example of {}.",
    "Classify these as old or new: {}, {}, {}", "How much does {} cost?", "What are the benefits of {}?",
    "How do I get started with {}?", "Create a quiz question on {}.", "Should I worry about {}?",
    "what's the best thing about {}", 'Translate "{}" into Spanish.',
    "Rewrite this sentence: I like {} a lot.", "Draft an email about {}.",
    "Write code that sorts a list of {}.", "How many kinds of {} are there?", "Who invented {}?",
    "Generate five ideas for {}.",
)  # fmt: skip
