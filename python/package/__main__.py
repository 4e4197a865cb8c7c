from torchloop import main

main()
